# Written by `python -m deploy.chart_files`. Edit the code that it names.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpubus
  annotations:
    admissions.enforcer/disabled: 'true'
webhooks:
- name: pods.gpubus.io
  clientConfig:
    service:
      namespace: '{{ .Release.Namespace }}'
      name: gpubus
      port: 443
      path: /admit
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - v1
    resources:
    - pods
    operations:
    - CREATE
  matchConditions:
  - name: wants-gpu
    expression: (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c, has(c.resources) && has(c.resources.limits) && c.resources.limits.exists(key, (key.startsWith('nvidia.com/gpu') || key.startsWith('nvidia.com/mig-') || key.startsWith('aliyun.com/gpu') || key.startsWith('nvidia.com/vgpu') || key.startsWith('gpubus.io/claimed-gpus') || key in {{ .Values.webhook.resourceMap | default dict | keys | sortAlpha | toJson }}) && string(c.resources.limits[key]) != '0')) || 'gpu-fraction' in object.metadata.?annotations.orValue({}) || object.metadata.?annotations.orValue({})[?'gpu-memory'].orValue('').matches('^[0-9]+$')
  - name: not-opted-out
    expression: '!(object.metadata.?labels.orValue({})[?''gpubus.io/webhook''].orValue('''') == ''ignore'' || object.metadata.?labels.orValue({})[?''hami.io/webhook''].orValue('''') == ''ignore'') || object.spec.?schedulerName.orValue('''') == ''gpubus'''
  - name: not-left-to-its-scheduler
    expression: '!(object.spec.?schedulerName.orValue('''') in {{ .Values.webhook.leaveSchedulers | default list | toJson }}) || (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c, has(c.resources) && has(c.resources.limits) && c.resources.limits.exists(key, ((key.startsWith(''nvidia.com/gpu'') || key.startsWith(''nvidia.com/mig-'') || key.startsWith(''aliyun.com/gpu'') || key.startsWith(''nvidia.com/vgpu'') || key.startsWith(''gpubus.io/claimed-gpus'') || key in {{ .Values.webhook.resourceMap | default dict | keys | sortAlpha | toJson }}) && key != ''nvidia.com/gpu'') && string(c.resources.limits[key]) != ''0''))'
  - name: opted-in
    expression: '{{ ne (.Values.webhook.routing | default "all") "opt-in" }} || object.spec.?schedulerName.orValue('''') == ''gpubus'' || object.metadata.?labels.orValue({})[?''gpubus.io/webhook''].orValue('''') == ''enabled'''
  failurePolicy: Fail
  reinvocationPolicy: IfNeeded
  sideEffects: None
  admissionReviewVersions:
  - v1
  timeoutSeconds: 10
  namespaceSelector:
    matchExpressions:
    - key: gpubus.io/webhook
      operator: NotIn
      values:
      - ignore
      - enabled
    - key: hami.io/webhook
      operator: NotIn
      values:
      - ignore
- name: enabled.gpubus.io
  clientConfig:
    service:
      namespace: '{{ .Release.Namespace }}'
      name: gpubus
      port: 443
      path: /admit/enabled
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - v1
    resources:
    - pods
    operations:
    - CREATE
  matchConditions:
  - name: wants-gpu
    expression: (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c, has(c.resources) && has(c.resources.limits) && c.resources.limits.exists(key, (key.startsWith('nvidia.com/gpu') || key.startsWith('nvidia.com/mig-') || key.startsWith('aliyun.com/gpu') || key.startsWith('nvidia.com/vgpu') || key.startsWith('gpubus.io/claimed-gpus') || key in {{ .Values.webhook.resourceMap | default dict | keys | sortAlpha | toJson }}) && string(c.resources.limits[key]) != '0')) || 'gpu-fraction' in object.metadata.?annotations.orValue({}) || object.metadata.?annotations.orValue({})[?'gpu-memory'].orValue('').matches('^[0-9]+$')
  - name: not-opted-out
    expression: '!(object.metadata.?labels.orValue({})[?''gpubus.io/webhook''].orValue('''') == ''ignore'' || object.metadata.?labels.orValue({})[?''hami.io/webhook''].orValue('''') == ''ignore'') || object.spec.?schedulerName.orValue('''') == ''gpubus'''
  - name: not-left-to-its-scheduler
    expression: '!(object.spec.?schedulerName.orValue('''') in {{ .Values.webhook.leaveSchedulers | default list | toJson }}) || (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c, has(c.resources) && has(c.resources.limits) && c.resources.limits.exists(key, ((key.startsWith(''nvidia.com/gpu'') || key.startsWith(''nvidia.com/mig-'') || key.startsWith(''aliyun.com/gpu'') || key.startsWith(''nvidia.com/vgpu'') || key.startsWith(''gpubus.io/claimed-gpus'') || key in {{ .Values.webhook.resourceMap | default dict | keys | sortAlpha | toJson }}) && key != ''nvidia.com/gpu'') && string(c.resources.limits[key]) != ''0''))'
  failurePolicy: Fail
  reinvocationPolicy: IfNeeded
  sideEffects: None
  admissionReviewVersions:
  - v1
  timeoutSeconds: 10
  namespaceSelector:
    matchExpressions:
    - key: gpubus.io/webhook
      operator: In
      values:
      - enabled
    - key: hami.io/webhook
      operator: NotIn
      values:
      - ignore
- name: left-out.gpubus.io
  clientConfig:
    service:
      namespace: '{{ .Release.Namespace }}'
      name: gpubus
      port: 443
      path: /admit/left-out
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - v1
    resources:
    - pods
    operations:
    - CREATE
  matchConditions:
  - name: wants-gpu
    expression: (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c, has(c.resources) && has(c.resources.limits) && c.resources.limits.exists(key, (key.startsWith('nvidia.com/gpu') || key.startsWith('nvidia.com/mig-') || key.startsWith('aliyun.com/gpu') || key.startsWith('nvidia.com/vgpu') || key.startsWith('gpubus.io/claimed-gpus') || key in {{ .Values.webhook.resourceMap | default dict | keys | sortAlpha | toJson }}) && string(c.resources.limits[key]) != '0')) || 'gpu-fraction' in object.metadata.?annotations.orValue({}) || object.metadata.?annotations.orValue({})[?'gpu-memory'].orValue('').matches('^[0-9]+$') || !(object.spec.?schedulerName.orValue('') in ['', 'default-scheduler', 'gpubus']) && !(object.metadata.?labels.orValue({})[?'gpubus.io/webhook'].orValue('') == 'ignore' || object.metadata.?labels.orValue({})[?'hami.io/webhook'].orValue('') == 'ignore') && ['scheduling.x-k8s.io/pod-group', 'scheduling.k8s.io/group-name', 'scheduling.volcano.sh/group-name', 'pod-group.scheduling.sigs.k8s.io/name', 'pod-group-name', 'pod-group.scheduling.sigs.k8s.io', 'gang.scheduling.koordinator.sh/name', 'yunikorn.apache.org/app-id', 'applicationId', 'ray.io/cluster', 'jobset.sigs.k8s.io/jobset-name', 'leaderworkerset.sigs.k8s.io/name', 'training.kubeflow.org/job-name'].exists(key, key in object.metadata.?labels.orValue({}) || key in object.metadata.?annotations.orValue({})) || size(object.spec.?resourceClaims.orValue([])) > 0
  - name: not-routed
    expression: '!(object.spec.?schedulerName.orValue('''') == ''gpubus'' && object.spec.?tolerations.orValue([]).exists(t, t.?key.orValue('''') == ''gpubus.io/share''))'
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  sideEffects: None
  admissionReviewVersions:
  - v1
  timeoutSeconds: 2
- name: workloads.gpubus.io
  clientConfig:
    service:
      namespace: '{{ .Release.Namespace }}'
      name: gpubus
      port: 443
      path: /admit/workloads
  rules:
  - apiGroups:
    - apps
    apiVersions:
    - '*'
    resources:
    - deployments
    - replicasets
    - statefulsets
    - daemonsets
    operations:
    - CREATE
    - UPDATE
  - apiGroups:
    - batch
    apiVersions:
    - '*'
    resources:
    - jobs
    - cronjobs
    operations:
    - CREATE
    - UPDATE
  - apiGroups:
    - batch.volcano.sh
    apiVersions:
    - '*'
    resources:
    - jobs
    operations:
    - CREATE
    - UPDATE
  - apiGroups:
    - jobset.x-k8s.io
    apiVersions:
    - '*'
    resources:
    - jobsets
    operations:
    - CREATE
    - UPDATE
  - apiGroups:
    - kubeflow.org
    apiVersions:
    - '*'
    resources:
    - pytorchjobs
    - tfjobs
    - mpijobs
    - xgboostjobs
    - paddlejobs
    - jaxjobs
    operations:
    - CREATE
    - UPDATE
  - apiGroups:
    - leaderworkerset.x-k8s.io
    apiVersions:
    - '*'
    resources:
    - leaderworkersets
    operations:
    - CREATE
    - UPDATE
  - apiGroups:
    - ray.io
    apiVersions:
    - '*'
    resources:
    - rayclusters
    - rayjobs
    - rayservices
    operations:
    - CREATE
    - UPDATE
  - apiGroups:
    - trainer.kubeflow.org
    apiVersions:
    - '*'
    resources:
    - trainjobs
    operations:
    - CREATE
    - UPDATE
  - apiGroups:
    - scheduling.x-k8s.io
    apiVersions:
    - '*'
    resources:
    - podgroups
    operations:
    - CREATE
    - UPDATE
  - apiGroups:
    - scheduling.volcano.sh
    apiVersions:
    - '*'
    resources:
    - podgroups
    operations:
    - CREATE
    - UPDATE
  - apiGroups:
    - scheduling.run.ai
    apiVersions:
    - '*'
    resources:
    - podgroups
    operations:
    - CREATE
    - UPDATE
  - apiGroups:
    - scheduling.k8s.io
    apiVersions:
    - '*'
    resources:
    - podgroups
    operations:
    - CREATE
    - UPDATE
  - apiGroups:
    - scheduling.sigs.k8s.io
    apiVersions:
    - '*'
    resources:
    - podgroups
    operations:
    - CREATE
    - UPDATE
  - apiGroups:
    - resource.k8s.io
    apiVersions:
    - v1
    resources:
    - resourceclaims
    operations:
    - CREATE
  matchConditions:
  - name: wants-gpu
    expression: '!(request.kind.kind == ''ReplicaSet'' && [''system:kube-controller-manager'', ''system:serviceaccount:kube-system:''].exists(c, request.userInfo.username.startsWith(c))) && ((object == null ? '''' : object.metadata.?annotations.orValue({})[?''gpubus.io/'' + (request.kind.kind == ''ReplicaSet'' ? ''deployment'' : request.kind.kind.lowerAscii()) + ''-creator''].orValue('''')) != (oldObject == null ? '''' : oldObject.metadata.?annotations.orValue({})[?''gpubus.io/'' + (request.kind.kind == ''ReplicaSet'' ? ''deployment'' : request.kind.kind.lowerAscii()) + ''-creator''].orValue('''')) || (request.kind.group in [''apps'', ''batch''] ? ((object.spec.?jobTemplate.orValue(object).spec.template.spec.?containers.orValue([]) + object.spec.?jobTemplate.orValue(object).spec.template.spec.?initContainers.orValue([])).exists(c, has(c.resources) && has(c.resources.limits) && c.resources.limits.exists(key, (key.startsWith(''nvidia.com/gpu'') || key.startsWith(''nvidia.com/mig-'') || key.startsWith(''aliyun.com/gpu'') || key.startsWith(''nvidia.com/vgpu'') || key.startsWith(''gpubus.io/claimed-gpus'') || key in {{ .Values.webhook.resourceMap | default dict | keys | sortAlpha | toJson }}) && string(c.resources.limits[key]) != ''0'')) || ''gpu-fraction'' in object.spec.?jobTemplate.orValue(object).spec.template.metadata.?annotations.orValue({}) || object.spec.?jobTemplate.orValue(object).spec.template.metadata.?annotations.orValue({})[?''gpu-memory''].orValue('''').matches(''^[0-9]+$'')) : (oldObject == null || object.?spec != oldObject.?spec || object.metadata.?labels.orValue({}) != oldObject.metadata.?labels.orValue({}) || object.metadata.?annotations.orValue({}) != oldObject.metadata.?annotations.orValue({})) && !(request.kind.kind == ''PodGroup'' && has(object.metadata.ownerReferences))))'
  failurePolicy: Ignore
  reinvocationPolicy: Never
  sideEffects: None
  admissionReviewVersions:
  - v1
  timeoutSeconds: 2
  namespaceSelector:
    matchExpressions:
    - key: gpubus.io/webhook
      operator: NotIn
      values:
      - ignore
    - key: hami.io/webhook
      operator: NotIn
      values:
      - ignore
