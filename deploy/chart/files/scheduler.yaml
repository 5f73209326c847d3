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
  - name: gpubus.io/claimed-gpus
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
  - name: nvidia.com/mig-1g.16gb.gfx
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.16gb.me.all
    ignoredByScheduler: true
  - name: nvidia.com/mig-1g.16gb-me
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
  - name: nvidia.com/mig-2g.32gb.gfx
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
  - name: nvidia.com/gpu-97gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-98gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-99gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-100gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-101gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-102gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-103gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-104gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-105gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-106gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-107gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-108gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-109gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-110gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-111gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-112gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-113gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-114gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-115gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-116gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-117gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-118gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-119gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-120gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-121gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-122gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-123gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-124gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-125gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-126gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-127gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-128gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-129gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-130gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-131gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-132gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-133gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-134gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-135gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-136gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-137gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-138gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-139gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-140gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-141gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-142gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-143gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-144gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-145gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-146gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-147gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-148gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-149gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-150gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-151gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-152gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-153gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-154gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-155gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-156gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-157gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-158gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-159gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-160gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-161gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-162gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-163gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-164gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-165gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-166gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-167gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-168gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-169gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-170gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-171gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-172gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-173gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-174gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-175gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-176gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-177gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-178gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-179gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-180gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-181gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-182gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-183gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-184gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-185gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-186gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-187gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-188gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-189gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-190gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-191gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-192gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-193gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-194gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-195gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-196gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-197gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-198gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-199gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-200gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-201gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-202gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-203gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-204gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-205gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-206gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-207gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-208gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-209gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-210gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-211gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-212gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-213gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-214gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-215gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-216gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-217gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-218gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-219gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-220gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-221gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-222gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-223gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-224gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-225gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-226gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-227gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-228gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-229gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-230gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-231gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-232gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-233gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-234gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-235gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-236gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-237gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-238gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-239gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-240gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-241gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-242gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-243gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-244gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-245gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-246gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-247gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-248gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-249gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-250gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-251gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-252gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-253gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-254gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-255gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-256gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-257gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-258gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-259gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-260gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-261gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-262gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-263gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-264gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-265gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-266gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-267gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-268gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-269gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-270gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-271gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-272gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-273gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-274gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-275gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-276gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-277gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-278gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-279gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-280gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-281gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-282gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-283gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-284gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-285gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-286gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-287gb
    ignoredByScheduler: true
  - name: nvidia.com/gpu-288gb
    ignoredByScheduler: true
  ignorable: false
  httpTimeout: 75s
  enableHTTPS: true
  tlsConfig:
    caFile: /etc/gpubus/tls/ca.crt
    certFile: /etc/gpubus/tls/tls.crt
    keyFile: /etc/gpubus/tls/tls.key
- urlPrefix: https://gpubus.{{ .Release.Namespace }}.svc
  nodeCacheCapable: true
  filterVerb: filter
  prioritizeVerb: prioritize
  weight: 1
  ignorable: true
  httpTimeout: 5s
  enableHTTPS: true
  tlsConfig:
    caFile: /etc/gpubus/tls/ca.crt
    certFile: /etc/gpubus/tls/tls.crt
    keyFile: /etc/gpubus/tls/tls.key
