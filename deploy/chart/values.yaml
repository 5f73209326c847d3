# docs/install.md explains the choices. A cluster has one gpubus, so objects have fixed names.
# A misspelt key, or two values that contradict each other, stop the install.

image:
  # No image is published: build deploy/Dockerfile and push it to a registry of yours.
  repository: gpubus
  tag: ""  # By default the chart's appVersion.
  digest: ""  # sha256:..., in place of the tag.
  pullPolicy: IfNotPresent
imagePullSecrets: []  # [{name: ...}], for every pod.
logLevel: info
podSecurityContext:  # Of the servers, the schedulers and the broker.
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

agent:
  # share: the agent is the node's device plugin. observe: NVIDIA's plugin stays.
  # A node labelled gpubus.io/mode=share or gpubus.io/mode=observe runs in that mode instead.
  mode: share
  excludeModels: []  # Such as [T400], to leave display cards out on share nodes.
  slots: 48  # Most containers on one card.
  # auto: the agent reads how each node's runtime is set up, and hands cards over to suit.
  # unchecked: it names them in NVIDIA_VISIBLE_DEVICES, or as cdiKind, and does not mount the node's /.
  handover: auto
  cdiKind: ""  # Such as nvidia.com/gpu, to use a CDI spec of yours in place of the agent's.
  runtimeSocket: ""  # The container runtime's, if it is in no usual place.
  driverRoot: ""  # With no container toolkit: the driver's folder, on GKE /home/kubernetes/bin/nvidia.
  driverLimits: true  # Have the driver limit each share's memory, where it can.
  kubeletDir: /var/lib/kubelet  # The kubelet's --root-dir.
  devicePluginDir: /var/lib/kubelet/device-plugins  # --root-dir does not move this.
  stateDir: /var/lib/gpubus
  runtimeClassName: nvidia  # Set it to "" where NVIDIA's runtime is the default.
  privileged: true  # MIG and SELinux need it.
  maxUnavailable: 10%  # Of the nodes, in an upgrade.
  extraArgs: []
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  holderResources: {}  # By default it requests 10m and 48Mi, and is limited to 128Mi.
  # From here on, the MPS pods follow the agent.
  nodeSelector:
    nvidia.com/gpu.present: "true"  # The GPU Operator's label. Set it to null to drop it.
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical
  podAnnotations: {}

mps:
  enabled: false  # Hold each share to its limits, on share nodes.
  multiUser: true  # Serve all Unix users at once, where the driver can.
  dir: /run/gpubus/mps
  resources:
    requests: {cpu: 50m, memory: 128Mi}

server:
  replicas: 2
  policy: ""  # By default the server's own.
  tlsPort: 8443  # The API server must reach the pods here. Private GKE clusters allow 10250.
  leaderLeaseSeconds: 15  # How long new GPU pods wait after the leader has crashed.
  bindDeadlineSeconds: 5  # The API server's time for a bind. A stopping agent waits that out.
  reserveAfterSeconds: 43200  # After so long, room is held for the first waiting pod or gang.
  movesPerHour: 60  # Of pods that are marked movable, for those that wait. 0 moves none.
  evacuationsPerHour: 5  # Nodes whose failed cards are emptied of pods. 0 empties none.
  steerPlainPods: false  # Keep pods without GPUs off the nodes that are short of CPU, if they can.
  shortlistSize: 1  # Where over 100 nodes fit, the scheduler is offered only the best so many.
  gateOver: 8  # Once so many GPU pods wait, new ones wait behind a scheduling gate. 0 gates none.
  accountLabels: []  # Pod labels to keep in the accounts, for `gpubus report --by label:KEY`.
  userLabel: ""  # The pod label in which a shared account names people, such as hub.jupyter.org/username.
  userLabelAccounts: []  # Only these may use it, such as [system:serviceaccount:jhub:hub]. See docs/teams.md.
  nodePools: []  # Experimental: pools of which an autoscaler is asked for nodes. See docs/autoscaling.md.
  evictOverusers: true  # Evict a pod that has taken memory promised to a neighbour. See docs/protection.md.
  allowScaleDown: false  # Let an autoscaler remove share nodes that hold bookings.
  extraArgs: []
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: system-cluster-critical
  podAnnotations: {}

scheduler:
  replicas: 2
  image:
    repository: registry.k8s.io/kube-scheduler
    tag: ""  # By default the cluster's version, as of the last install or upgrade.
    digest: ""
    pullPolicy: IfNotPresent
  extraArgs: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: system-cluster-critical
  podAnnotations: {}

quotas:
  installTeamCrd: true  # Set it to false if you manage the definition of Team yourself.
  # Those that you lack: nos.nebuly.com and scheduling.x-k8s.io for elastic quotas, and
  # scheduling.run.ai for KAI's queues.
  installCrds: []
  lendUnguaranteed: false  # Let teams borrow cards beyond the sum of all minimums.
  cardGb: 0  # What a whole card costs a quota, as in nos. 0 is its real memory.

gangs:
  installCrds: []  # Of scheduling.x-k8s.io and scheduling.volcano.sh, the PodGroups that you lack.
  # The next two are for clusters from which that scheduler has been removed.
  enqueueVolcanoGroups: false  # Kubeflow makes no pod while Volcano's PodGroup is pending.
  schedulerAliases: []  # Also schedule the pods without GPUs that name these, such as volcano.

kafka:
  enabled: true  # One small broker. For your own, set this to false and fill in `external`.
  topicPrefix: gpubus
  partitions: 4  # Fixed once the topics exist.
  external:
    brokers: []  # host:port
    tls:
      enabled: false
      caSecret: ""  # Holds ca.crt. By default the system's authorities are trusted.
      clientSecret: ""  # Holds tls.crt and tls.key.
    sasl:
      mechanism: ""  # PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER.
      secret: ""  # Holds username and password, or for OAUTHBEARER token.
  # The rest is for the chart's own broker.
  image:
    repository: apache/kafka
    tag: 4.4.0
    digest: ""
    pullPolicy: IfNotPresent
  heap: 512m
  persistence:  # The claim gpubus-broker, which outlives `helm uninstall`.
    enabled: true  # With false, history and accounts go whenever the broker's pod is replaced.
    size: 20Gi
    storageClass: ""  # By default the cluster's default class.
    existingClaim: ""  # A claim of yours, in place of gpubus-broker.
  resources:
    requests: {cpu: 250m, memory: 1Gi}
  nodeSelector: {}
  # Leave a dead node soon. GPU pods wait once the servers have had no bus for five minutes.
  tolerations:
    - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
    - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
  affinity: {}
  priorityClassName: system-cluster-critical
  podAnnotations: {}

tls:
  # By default the servers make and renew their own certificates. To supply them, name two
  # Secrets that each hold ca.crt, tls.crt and tls.key.
  serverSecret: ""
  schedulerSecret: ""
  schedulerCommonName: gpubus-scheduler

webhook:
  # all: every GPU pod is gpubus's. opt-in: only one that names the scheduler gpubus, or whose own
  # or namespace's label is gpubus.io/webhook=enabled. docs/trial.md starts with that.
  routing: all
  leaveSchedulers: []  # Such as [volcano]. Whole-card pods that name one stay with it.
  resourceMap: {}  # HAMi's resources as renamed, such as {example.com/vmem: nvidia.com/gpumem}.
  shareNodeSelector: ""  # What left-out pods are kept off. By default, where the share agent runs.
  # GPU pods here are left alone. The GPU Operator's validators preset their node.
  ignoredNamespaces: [gpu-operator, nvidia-gpu-operator]

gpushare:
  compat: false  # Also write gpushare's pod annotations and node capacity.
  unit: GiB  # What aliyun.com/gpu-mem counts: GiB or MiB.

mirror:
  enabled: true  # Keep GpuNode and GpuPod objects, and a Lease for each node.
  namespace: ""  # It must exist. By default the release's.
  installCrds: true  # Set it to false if nvidia-gpu-scheduler has left its own.

rbac:
  viewers: []  # Who sees every team, such as [{kind: Group, name: ml-platform}].
  # Anyone signed in may read the webhook's registration, which tells the command where gpubus is.
  # With false, only `viewers` may.
  publicDiscovery: true
  # Whoever may list pods in a namespace may use the command for it, if they may read the
  # registration. It installs the definition of Login.
  selfService: true
  # Who may read /metrics, beside the ServiceMonitor and whoever may already `get` that URL, such as
  # [{kind: ServiceAccount, name: prometheus, namespace: monitoring}].
  metricsReaders: []

networkPolicy:
  enabled: true
  metricsFrom:  # Who may reach the probes on port 8080, as NetworkPolicy peers. Metrics need a token.
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

serviceMonitor:  # Needs the Prometheus Operator, as the next does.
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
dashboards:  # A ConfigMap for Grafana's sidecar.
  enabled: false
  namespace: ""  # By default the release's.
  labels:
    grafana_dashboard: "1"
