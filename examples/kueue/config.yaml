# Merge these keys into Kueue's own configuration, and restart it: see docs/kueue.md.
apiVersion: config.kueue.x-k8s.io/v1beta2
kind: Configuration
resources:
  excludeResourcePrefixes: [nvidia.com/priority]  # HAMi's. gpubus removes it from the pods.
  transformations:
    - input: nvidia.com/gpumem
      strategy: Replace
      multiplyBy: nvidia.com/gpu
      outputs: {nvidia.com/total-gpumem: "1"}
    # A hundredth of the usable memory of your largest card, here an H100's 81,079 MiB.
    - input: nvidia.com/gpumem-percentage
      strategy: Replace
      multiplyBy: nvidia.com/gpu
      outputs: {nvidia.com/total-gpumem: "810.79"}
    # Write "1" if gpubus runs with --gpushare-unit MiB.
    - input: aliyun.com/gpu-mem
      strategy: Replace
      multiplyBy: nvidia.com/gpu
      outputs: {nvidia.com/total-gpumem: "1024"}
    # Repeat this for each of nos's sizes that you use.
    - input: nvidia.com/gpu-10gb
      strategy: Replace
      multiplyBy: nvidia.com/gpu
      outputs: {nvidia.com/total-gpumem: "10240"}
    - input: nvidia.com/gpucores
      strategy: Replace
      multiplyBy: nvidia.com/gpu
      outputs: {nvidia.com/total-gpucores: "1"}
    - input: aliyun.com/gpu-core.percentage
      strategy: Replace
      multiplyBy: nvidia.com/gpu
      outputs: {nvidia.com/total-gpucores: "1"}
    - {input: nvidia.com/vgpu, strategy: Replace, outputs: {nvidia.com/gpu: "1"}}
    - {input: nvidia.com/gpu.shared, strategy: Replace, outputs: {nvidia.com/gpu: "1"}}
# So long that Kueue leaves a job alone while it waits in gpubus's queue.
waitForPodsReady: {timeout: 720h, blockAdmission: false}
