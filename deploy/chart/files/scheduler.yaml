# Written by `python -m deploy.chart_files`. Edit the code that it names.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection:
  leaderElect: true
  resourceNamespace: '{{ .Release.Namespace }}'
  resourceName: gpubus-scheduler
clientConnection:
  qps: 200
  burst: 400
percentageOfNodesToScore: 100
profiles:
- schedulerName: gpubus
  plugins:
    preScore:
      disabled: &id001
      - name: NodeResourcesFit
      - name: NodeResourcesBalancedAllocation
    score:
      disabled: *id001
  pluginConfig:
  - name: PodTopologySpread
    args:
      defaultingType: List
      defaultConstraints: []
extenders:
- urlPrefix: https://gpubus.{{ .Release.Namespace }}.svc
  nodeCacheCapable: true
  filterVerb: filter
  preemptVerb: preempt
  bindVerb: bind
  managedResources:
  - name: nvidia.com/gpu
    ignoredByScheduler: true
  - name: aliyun.com/gpu-mem
    ignoredByScheduler: true
  - name: nvidia.com/gpumem
    ignoredByScheduler: true
  - name: nvidia.com/gpumem-percentage
    ignoredByScheduler: true
  - name: nvidia.com/gpucores
    ignoredByScheduler: true
  - name: aliyun.com/gpu-core.percentage
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.5gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.6gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.10gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.11gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.12gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.16gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.18gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.20gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.22gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.23gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.24gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.33gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.34gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.35gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.36gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.45gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.46gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.47gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.48gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.67gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.68gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.70gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.72gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.10gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.12gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.16gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.20gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.22gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.24gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.32gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.33gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.35gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.36gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.45gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.46gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.47gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.48gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.67gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.68gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.70gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.72gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-3g.20gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-3g.39gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-3g.40gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-3g.47gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-3g.48gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-3g.69gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-3g.70gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-3g.71gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-3g.72gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-3g.90gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-3g.93gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-3g.95gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-3g.96gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-3g.135gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-3g.139gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-3g.140gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-3g.144gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.20gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.24gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.39gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.40gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.47gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.48gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.69gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.70gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.71gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.72gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.90gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.93gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.95gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.96gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.135gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.139gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.140gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.144gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-7g.40gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-7g.79gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-7g.80gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-7g.94gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-7g.96gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-7g.140gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-7g.141gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-7g.144gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-7g.180gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-7g.186gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-7g.189gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-7g.192gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-7g.269gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-7g.270gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-7g.278gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-7g.279gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-7g.288gb
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.5gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.6gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.10gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.11gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.12gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.16gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.18gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.20gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.22gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.23gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.24gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.33gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.34gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.35gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.36gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.45gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.46gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.47gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.48gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.67gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.68gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.70gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.72gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.12gb.me
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.24gb.gfx
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.24gb.me.all
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.24gb-me
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.48gb.gfx
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.48gb.me.all
    ignoredByScheduler: true
  - name: nvidia.com/mig-2g.48gb-me
    ignoredByScheduler: true
  - name: nvidia.com/mig-4g.96gb.gfx
    ignoredByScheduler: true
  - name: nvidia.com/gpu-1gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-2gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-3gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-4gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-5gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-6gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-7gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-8gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-9gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-10gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-11gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-12gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-13gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-14gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-15gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-16gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-17gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-18gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-19gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-20gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-21gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-22gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-23gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-24gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-25gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-26gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-27gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-28gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-29gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-30gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-31gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-32gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-33gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-34gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-35gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-36gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-37gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-38gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-39gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-40gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-41gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-42gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-43gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-44gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-45gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-46gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-47gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-48gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-49gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-50gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-51gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-52gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-53gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-54gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-55gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-56gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-57gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-58gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-59gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-60gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-61gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-62gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-63gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-64gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-65gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-66gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-67gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-68gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-69gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-70gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-71gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-72gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-73gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-74gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-75gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-76gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-77gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-78gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-79gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-80gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-81gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-82gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-83gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-84gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-85gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-86gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-87gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-88gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-89gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-90gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-91gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-92gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-93gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-94gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-95gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-96gb
    ignoredByScheduler: true
  ignorable: false
  httpTimeout: 15s
  enableHTTPS: true
  tlsConfig:
    caFile: /etc/gpubus/tls/ca.crt
    certFile: /etc/gpubus/tls/tls.crt
    keyFile: /etc/gpubus/tls/tls.key
- urlPrefix: https://gpubus.{{ .Release.Namespace }}.svc
  nodeCacheCapable: true
  prioritizeVerb: prioritize
  weight: 1
  ignorable: true
  httpTimeout: 5s
  enableHTTPS: true
  tlsConfig:
    caFile: /etc/gpubus/tls/ca.crt
    certFile: /etc/gpubus/tls/tls.crt
    keyFile: /etc/gpubus/tls/tls.key
