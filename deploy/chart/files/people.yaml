# Written by `python -m deploy.chart_files`. Edit the code that it names.
items:
- apiVersion: admissionregistration.k8s.io/v1
  kind: ValidatingAdmissionPolicy
  metadata:
    name: gpubus-people
  spec:
    failurePolicy: Fail
    matchConstraints:
      resourceRules:
      - apiGroups:
        - ''
        apiVersions:
        - '*'
        resources:
        - pods
        - pods/status
        - pods/binding
        - bindings
        operations:
        - CREATE
        - UPDATE
      - apiGroups:
        - apps
        apiVersions:
        - '*'
        resources:
        - deployments
        - deployments/status
        - replicasets
        - replicasets/status
        - statefulsets
        - statefulsets/status
        - daemonsets
        - daemonsets/status
        operations:
        - CREATE
        - UPDATE
      - apiGroups:
        - batch
        apiVersions:
        - '*'
        resources:
        - jobs
        - jobs/status
        - cronjobs
        - cronjobs/status
        operations:
        - CREATE
        - UPDATE
      - apiGroups:
        - batch.volcano.sh
        apiVersions:
        - '*'
        resources:
        - jobs
        - jobs/status
        operations:
        - CREATE
        - UPDATE
      - apiGroups:
        - jobset.x-k8s.io
        apiVersions:
        - '*'
        resources:
        - jobsets
        - jobsets/status
        operations:
        - CREATE
        - UPDATE
      - apiGroups:
        - kubeflow.org
        apiVersions:
        - '*'
        resources:
        - pytorchjobs
        - pytorchjobs/status
        - tfjobs
        - tfjobs/status
        - mpijobs
        - mpijobs/status
        - xgboostjobs
        - xgboostjobs/status
        - paddlejobs
        - paddlejobs/status
        - jaxjobs
        - jaxjobs/status
        operations:
        - CREATE
        - UPDATE
      - apiGroups:
        - leaderworkerset.x-k8s.io
        apiVersions:
        - '*'
        resources:
        - leaderworkersets
        - leaderworkersets/status
        operations:
        - CREATE
        - UPDATE
      - apiGroups:
        - ray.io
        apiVersions:
        - '*'
        resources:
        - rayclusters
        - rayclusters/status
        - rayjobs
        - rayjobs/status
        - rayservices
        - rayservices/status
        operations:
        - CREATE
        - UPDATE
      - apiGroups:
        - trainer.kubeflow.org
        apiVersions:
        - '*'
        resources:
        - trainjobs
        - trainjobs/status
        operations:
        - CREATE
        - UPDATE
    variables:
    - name: pod
      expression: request.kind.group == ''
    - name: key
      expression: 'variables.pod ? ''gpubus.io/user'' : ''gpubus.io/'' + (request.kind.kind == ''ReplicaSet'' ? ''deployment'' : request.kind.kind.lowerAscii()) + ''-creator'''
    - name: now
      expression: '(object == null ? '''' : object.metadata.?annotations.orValue({})[?variables.key].orValue(''''))'
    - name: before
      expression: '(oldObject == null ? '''' : oldObject.metadata.?annotations.orValue({})[?variables.key].orValue(''''))'
    validations:
    - expression: 'variables.now == variables.before || (variables.pod ? request.kind.kind == ''Pod'' && oldObject == null : variables.now == '''' || request.kind.kind == ''ReplicaSet'' && [''system:kube-controller-manager'', ''system:serviceaccount:kube-system:''].exists(c, request.userInfo.username.startsWith(c)) || oldObject == null && (variables.now == request.userInfo.username || request.userInfo.username.startsWith(''system:'') && object.metadata.?ownerReferences.orValue([]).exists(owner, variables.now == request.userInfo.username + '' for '' + owner.uid)))'
      reason: Forbidden
      messageExpression: '''only gpubus may set, change or remove the annotation '' + variables.key + '', which says whose work this is; leave it out of a new object, and leave it as it is on an existing one'''
- apiVersion: admissionregistration.k8s.io/v1
  kind: ValidatingAdmissionPolicyBinding
  metadata:
    name: gpubus-people
  spec:
    policyName: gpubus-people
    validationActions:
    - Deny
rules:
- apiGroups:
  - apps
  resources:
  - deployments
  - replicasets
  - statefulsets
  - daemonsets
  verbs:
  - get
- apiGroups:
  - batch
  resources:
  - jobs
  - cronjobs
  verbs:
  - get
- apiGroups:
  - batch.volcano.sh
  resources:
  - jobs
  verbs:
  - get
- apiGroups:
  - jobset.x-k8s.io
  resources:
  - jobsets
  verbs:
  - get
- apiGroups:
  - kubeflow.org
  resources:
  - pytorchjobs
  - tfjobs
  - mpijobs
  - xgboostjobs
  - paddlejobs
  - jaxjobs
  verbs:
  - get
- apiGroups:
  - leaderworkerset.x-k8s.io
  resources:
  - leaderworkersets
  verbs:
  - get
- apiGroups:
  - ray.io
  resources:
  - rayclusters
  - rayjobs
  - rayservices
  verbs:
  - get
- apiGroups:
  - trainer.kubeflow.org
  resources:
  - trainjobs
  verbs:
  - get
