# Every server exports the whole view, so each rule reduces the servers to one. Where series have
# a `cluster` label, each cluster alerts by itself. docs/monitoring.md lists the rules.
groups:
  - name: gpubus.service
    rules:
      - alert: GpubusDown
        # The second half finds one cluster of several that has gone.
        expr: |
          absent(gpubus_ready)
          or (
            group by (cluster) (max_over_time(gpubus_ready[1h]))
            unless max by (cluster) (gpubus_ready) == 1
          )
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No gpubus server is ready.
          description: GPU pods cannot be scheduled, nor created unless only Kafka is down. Read the server's /readyz and its log.
      - alert: GpubusNoLeader
        expr: max by (cluster) (gpubus_leader) == 0 and max by (cluster) (gpubus_ready) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gpubus server leads.
          description: GPU pods are not bound. Check that the servers can write their Lease.
      - alert: GpubusBusBlind
        expr: max by (cluster, instance) (gpubus_bus_blind_seconds) > 60
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read Kafka, or cannot keep up with it."
          description: After --bus-outage-seconds, 300 by default, it refuses new GPU pods.
      - alert: GpubusBusLagging
        expr: |
          histogram_quantile(
            0.9, sum by (cluster, instance, le) (rate(gpubus_bus_lag_seconds_bucket[5m]))
          ) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Records take over 2 s to reach {{ $labels.instance }}.
          description: Check the server's CPU, the brokers, and that their clocks agree.
      - alert: GpubusSlowVerbs
        expr: |
          histogram_quantile(0.99, sum by (cluster, verb, le) (
            rate(gpubus_verb_seconds_bucket{verb=~"filter|prioritize"}[5m])
          )) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The slowest {{ $labels.verb }} calls take over 250 ms.
          description: The scheduler waits for each in turn. Check the server's CPU limit.
      - alert: GpubusBindsFailing
        expr: |
          sum by (cluster) (rate(gpubus_binds_total{result=~"failed|unknown"}[10m]))
          / sum by (cluster) (rate(gpubus_binds_total[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The API server fails over a tenth of all binds.
          description: The leader's log has each cause.
      - alert: GpubusMalformedRecords
        expr: max by (cluster, topic) (increase(gpubus_malformed_records_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Records in the {{ $labels.topic }} topic keep being skipped.
          description: Something else writes to it, or an agent is newer than the server.
      - alert: GpubusDecisionsLost
        expr: sum by (cluster) (increase(gpubus_dropped_decisions_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Decisions were dropped before Kafka took them.
          description: History and GPU-hours have a gap. Bookings are not affected.
      - alert: GpubusAccountsFailing
        expr: max by (cluster) (gpubus_accounts_failing) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The accounts are not being stored.
          description: "`gpubus doctor` says why. Bookings are not affected."
      - alert: GpubusCertificateEnding
        expr: |
          min by (cluster, certificate) (gpubus_certificate_expiry_timestamp_seconds) - time()
          < 7 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.certificate }} certificate ends within a week.
          description: After that no GPU pod can be created. Find out why it was not renewed.
  - name: gpubus.cards
    rules:
      - alert: GpubusAgentSilent
        expr: max by (cluster, node) (gpubus_node_alive) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The GPU agent of {{ $labels.node }} is silent.
          description: The node takes no GPU pods. The agent's log names the step that fails.
      - alert: GpubusNodeRefusing
        expr: max by (cluster, node, reason) (gpubus_node_refusing{reason=~"no_gpus|no_plugin|unbooked_pod"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} takes no GPU pods: {{ $labels.reason }}."
          description: See `gpubus top node {{ $labels.node }}`.
      - alert: GpubusGpuUnhealthy
        # Cordoning the card says that someone has seen to it.
        expr: |
          max by (cluster, node, gpu, uuid) (gpubus_gpu_healthy) == 0
          unless max by (cluster, node, gpu, uuid) (gpubus_gpu_cordoned) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.node }} has failed.
          description: "`gpubus top node {{ $labels.node }}` names the fault. Cordon the card to end this alert."
      - alert: GpubusPodsOnFailedGpu
        # A fault that clears by itself does so in five minutes.
        expr: |
          max by (cluster, node, gpu, uuid) (gpubus_gpu_pods) > 0
          and max by (cluster, node, gpu, uuid) (gpubus_gpu_healthy) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pods are still on the failed GPU {{ $labels.gpu }} of {{ $labels.node }}.
          description: "They are billed until they end. `gpubus drain {{ $labels.node }} --gpu {{ $labels.gpu }}` evicts them, or says what stops it."
      - alert: GpubusDrift
        expr: max by (cluster, node, uuid, kind) (gpubus_drift_mib) > 512
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A card of {{ $labels.node }} is used beyond its bookings: {{ $labels.kind }}."
          description: Its pods may run out of memory. The events of the pod or the node say who uses it.
      - alert: GpubusPodsWaiting
        expr: max by (cluster) (gpubus_longest_wait_seconds) > 1800
        for: 5m
        labels: {severity: info}
        annotations:
          summary: A GPU pod has waited for over 30 minutes.
          description: "`gpubus why POD` says what stands in its way."
      - alert: GpubusHeldCardsIdle
        expr: max by (cluster) (gpubus_held_idle_gpus) > 0
        for: 2h
        labels: {severity: info}
        annotations:
          summary: Cards have been held for a waiting job, and idle, for two hours.
          description: "`gpubus queue` shows where. A pod that never ends may be in the way."
      - alert: GpubusGangAborting
        expr: sum by (cluster) (increase(gpubus_gang_aborts_total[10m])) > 3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A gang is planned again and again, and never bound.
          description: "`gpubus queue` and its GangAborted events give the cause."
      - alert: GpubusMemoryStranded
        expr: |
          sum by (cluster) (max by (cluster, reason) (gpubus_stranded_mib))
          / max by (cluster) (gpubus_usable_mib) > 0.2
          and max by (cluster) (gpubus_waiting_pods) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Over a fifth of all GPU memory is stranded while pods wait.
          description: The cluster dashboard shows the causes and the cards.
