# promtool test rules deploy/prometheus/alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a server that is replaced is no outage, but losing both is
    interval: 1m
    input_series:
      - {series: 'gpubus_ready{instance="a"}', values: 1x10 stale}
      - {series: 'gpubus_ready{instance="b"}', values: 0x5 1x14 stale}
    alert_rule_test:
      - {eval_time: 20m, alertname: GpubusDown, exp_alerts: []}
      - eval_time: 26m
        alertname: GpubusDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No gpubus server is ready.
              description: GPU pods cannot be scheduled, nor created unless only Kafka is down. Read the server's /readyz and its log.
  - name: a server that never gets ready is down
    interval: 1m
    input_series:
      - {series: 'gpubus_ready{instance="a"}', values: 0x10}
      - {series: 'gpubus_ready{instance="b"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 2m, alertname: GpubusDown, exp_alerts: []}
      - eval_time: 4m
        alertname: GpubusDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No gpubus server is ready.
              description: GPU pods cannot be scheduled, nor created unless only Kafka is down. Read the server's /readyz and its log.
  - name: one cluster of two goes
    interval: 1m
    input_series:
      - {series: 'gpubus_ready{cluster="east"}', values: 1x30}
      - {series: 'gpubus_ready{cluster="west"}', values: 1x5 stale}
    alert_rule_test:
      - {eval_time: 5m, alertname: GpubusDown, exp_alerts: []}
      - eval_time: 12m
        alertname: GpubusDown
        exp_alerts:
          - exp_labels: {severity: critical, cluster: west}
            exp_annotations:
              summary: No gpubus server is ready.
              description: GPU pods cannot be scheduled, nor created unless only Kafka is down. Read the server's /readyz and its log.
  - name: a standby is no missing leader
    interval: 1m
    input_series:
      - {series: 'gpubus_ready{instance="a"}', values: 1x20}
      - {series: 'gpubus_ready{instance="b"}', values: 1x20}
      - {series: 'gpubus_leader{instance="a"}', values: 1x9 0x10}
      - {series: 'gpubus_leader{instance="b"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: GpubusNoLeader, exp_alerts: []}
      - eval_time: 13m
        alertname: GpubusNoLeader
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No gpubus server leads.
              description: GPU pods are not bound. Check that the servers can write their Lease.
  - name: a blind server alerts before it refuses pods
    interval: 1m
    input_series:
      - {series: 'gpubus_bus_blind_seconds{instance="a"}', values: 0+60x6}
      - {series: 'gpubus_bus_blind_seconds{instance="b"}', values: 0x6}
    alert_rule_test:
      - {eval_time: 1m, alertname: GpubusBusBlind, exp_alerts: []}
      - eval_time: 3m
        alertname: GpubusBusBlind
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: a cannot read Kafka, or cannot keep up with it.
              description: After --bus-outage-seconds, 300 by default, it refuses new GPU pods.
  - name: only the lagging server is named
    interval: 1m
    input_series:
      - {series: 'gpubus_bus_lag_seconds_bucket{instance="a", le="2.0"}', values: 0+1x20}
      - {series: 'gpubus_bus_lag_seconds_bucket{instance="a", le="4.0"}', values: 0+100x20}
      - {series: 'gpubus_bus_lag_seconds_bucket{instance="a", le="+Inf"}', values: 0+100x20}
      - {series: 'gpubus_bus_lag_seconds_bucket{instance="b", le="2.0"}', values: 0+100x20}
      - {series: 'gpubus_bus_lag_seconds_bucket{instance="b", le="4.0"}', values: 0+100x20}
      - {series: 'gpubus_bus_lag_seconds_bucket{instance="b", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: GpubusBusLagging, exp_alerts: []}
      - eval_time: 15m
        alertname: GpubusBusLagging
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Records take over 2 s to reach a.
              description: Check the server's CPU, the brokers, and that their clocks agree.
  - name: a bind may be slow, but a filter may not
    interval: 1m
    input_series:
      - {series: 'gpubus_verb_seconds_bucket{verb="filter", le="0.25"}', values: 0+90x20}
      - {series: 'gpubus_verb_seconds_bucket{verb="filter", le="1.0"}', values: 0+100x20}
      - {series: 'gpubus_verb_seconds_bucket{verb="filter", le="+Inf"}', values: 0+100x20}
      - {series: 'gpubus_verb_seconds_bucket{verb="bind", le="0.25"}', values: 0+90x20}
      - {series: 'gpubus_verb_seconds_bucket{verb="bind", le="1.0"}', values: 0+100x20}
      - {series: 'gpubus_verb_seconds_bucket{verb="bind", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: GpubusSlowVerbs, exp_alerts: []}
      - eval_time: 15m
        alertname: GpubusSlowVerbs
        exp_alerts:
          - exp_labels: {severity: warning, verb: filter}
            exp_annotations:
              summary: The slowest filter calls take over 250 ms.
              description: The scheduler waits for each in turn. Check the server's CPU limit.
  - name: refused binds are routine, failed ones are not
    interval: 1m
    input_series:
      - {series: 'gpubus_binds_total{result="bound"}', values: 0+10x60}
      - {series: 'gpubus_binds_total{result="refused"}', values: 0+10x60}
      - {series: 'gpubus_binds_total{result="failed"}', values: 0x29 0+10x30}
    alert_rule_test:
      - {eval_time: 29m, alertname: GpubusBindsFailing, exp_alerts: []}
      - eval_time: 55m
        alertname: GpubusBindsFailing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The API server fails over a tenth of all binds.
              description: The leader's log has each cause.
  - name: one bad record passes, a stream of them does not
    interval: 1m
    input_series:
      - {series: 'gpubus_malformed_records_total{instance="a", topic="gpus"}', values: 0 1x29 1+1x30}
      - {series: 'gpubus_malformed_records_total{instance="b", topic="gpus"}', values: 0 1x29 1+1x30}
    alert_rule_test:
      - {eval_time: 20m, alertname: GpubusMalformedRecords, exp_alerts: []}
      - eval_time: 55m
        alertname: GpubusMalformedRecords
        exp_alerts:
          - exp_labels: {severity: warning, topic: gpus}
            exp_annotations:
              summary: Records in the gpus topic keep being skipped.
              description: Something else writes to it, or an agent is newer than the server.
  - name: lost decisions
    interval: 1m
    input_series:
      - {series: 'gpubus_dropped_decisions_total{instance="a"}', values: 0x5 40x5}
    alert_rule_test:
      - {eval_time: 5m, alertname: GpubusDecisionsLost, exp_alerts: []}
      - eval_time: 7m
        alertname: GpubusDecisionsLost
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Decisions were dropped before Kafka took them.
              description: History and GPU-hours have a gap. Bookings are not affected.
  - name: the server with the older certificate counts
    interval: 1m
    input_series:
      - {series: 'gpubus_certificate_expiry_timestamp_seconds{instance="a", certificate="server"}', values: 605400x30}
      - {series: 'gpubus_certificate_expiry_timestamp_seconds{instance="b", certificate="server"}', values: 9000000x30}
    alert_rule_test:
      - {eval_time: 15m, alertname: GpubusCertificateEnding, exp_alerts: []}
      - eval_time: 25m
        alertname: GpubusCertificateEnding
        exp_alerts:
          - exp_labels: {severity: warning, certificate: server}
            exp_annotations:
              summary: The server certificate ends within a week.
              description: After that no GPU pod can be created. Find out why it was not renewed.
  - name: a node is silent once, and only if both servers say so
    interval: 1m
    input_series:
      - {series: 'gpubus_node_alive{instance="a", node="n1"}', values: 1 0x10}
      - {series: 'gpubus_node_alive{instance="b", node="n1"}', values: 1 0x10}
      - {series: 'gpubus_node_alive{instance="a", node="n2"}', values: 0x10}
      - {series: 'gpubus_node_alive{instance="b", node="n2"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: GpubusAgentSilent, exp_alerts: []}
      - eval_time: 8m
        alertname: GpubusAgentSilent
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations:
              summary: The GPU agent of n1 is silent.
              description: The node takes no GPU pods. The agent's log names the step that fails.
  - name: a silent node does not alert twice
    interval: 1m
    input_series:
      - {series: 'gpubus_node_refusing{instance="a", node="n1", reason="no_plugin"}', values: 1x20}
      - {series: 'gpubus_node_refusing{instance="b", node="n1", reason="no_plugin"}', values: 1x20}
      - {series: 'gpubus_node_refusing{instance="a", node="n2", reason="agent_silent"}', values: 1x20}
      - {series: 'gpubus_node_refusing{instance="b", node="n2", reason="agent_silent"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: GpubusNodeRefusing, exp_alerts: []}
      - eval_time: 16m
        alertname: GpubusNodeRefusing
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, reason: no_plugin}
            exp_annotations:
              summary: 'n1 takes no GPU pods: no_plugin.'
              description: See `gpubus top node n1`.
  - name: a failed card alerts until it is cordoned
    interval: 1m
    input_series:
      - {series: 'gpubus_gpu_healthy{instance="a", node="n1", gpu="3", uuid="GPU-3"}', values: 1 1 0x10}
      - {series: 'gpubus_gpu_healthy{instance="b", node="n1", gpu="3", uuid="GPU-3"}', values: 1 1 0x10}
      - {series: 'gpubus_gpu_cordoned{instance="a", node="n1", gpu="3", uuid="GPU-3"}', values: 0x6 1x5}
      - {series: 'gpubus_gpu_cordoned{instance="b", node="n1", gpu="3", uuid="GPU-3"}', values: 0x6 1x5}
    alert_rule_test:
      - {eval_time: 1m, alertname: GpubusGpuUnhealthy, exp_alerts: []}
      - eval_time: 5m
        alertname: GpubusGpuUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, gpu: '3', uuid: GPU-3}
            exp_annotations:
              summary: GPU 3 of n1 has failed.
              description: '`gpubus top node n1` names the fault. Cordon the card to end this alert.'
      - {eval_time: 9m, alertname: GpubusGpuUnhealthy, exp_alerts: []}
  - name: pods that stay on a failed card alert, and those that leave it do not
    interval: 1m
    input_series:
      - {series: 'gpubus_gpu_healthy{instance="a", node="n1", gpu="0", uuid="GPU-0"}', values: 1x20}
      - {series: 'gpubus_gpu_healthy{instance="a", node="n1", gpu="1", uuid="GPU-1"}', values: 0x20}
      - {series: 'gpubus_gpu_healthy{instance="a", node="n1", gpu="2", uuid="GPU-2"}', values: 0x20}
      - {series: 'gpubus_gpu_pods{instance="a", node="n1", gpu="0", uuid="GPU-0"}', values: 1x20}
      - {series: 'gpubus_gpu_pods{instance="a", node="n1", gpu="1", uuid="GPU-1"}', values: 1 1 0x18}
      - {series: 'gpubus_gpu_pods{instance="a", node="n1", gpu="2", uuid="GPU-2"}', values: 2 2 1x18}
    alert_rule_test:
      - {eval_time: 10m, alertname: GpubusPodsOnFailedGpu, exp_alerts: []}
      - eval_time: 16m
        alertname: GpubusPodsOnFailedGpu
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, gpu: '2', uuid: GPU-2}
            exp_annotations:
              summary: Pods are still on the failed GPU 2 of n1.
              description: They are billed until they end. `gpubus drain n1 --gpu 2` evicts them, or says what stops it.
  - name: two servers do not add up to a drift
    interval: 1m
    input_series:
      - {series: 'gpubus_drift_mib{instance="a", node="n1", uuid="GPU-0", kind="over-share"}', values: 400x20 4000x20}
      - {series: 'gpubus_drift_mib{instance="b", node="n1", uuid="GPU-0", kind="over-share"}', values: 400x20 4000x20}
    alert_rule_test:
      - {eval_time: 20m, alertname: GpubusDrift, exp_alerts: []}
      - eval_time: 40m
        alertname: GpubusDrift
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, uuid: GPU-0, kind: over-share}
            exp_annotations:
              summary: 'A card of n1 is used beyond its bookings: over-share.'
              description: Its pods may run out of memory. The events of the pod or the node say who uses it.
  - name: a long wait
    interval: 1m
    input_series:
      - {series: 'gpubus_longest_wait_seconds{instance="a"}', values: 0+60x40}
      - {series: 'gpubus_longest_wait_seconds{instance="b"}', values: 0+60x40}
    alert_rule_test:
      - {eval_time: 30m, alertname: GpubusPodsWaiting, exp_alerts: []}
      - eval_time: 38m
        alertname: GpubusPodsWaiting
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: A GPU pod has waited for over 30 minutes.
              description: '`gpubus why POD` says what stands in its way.'
  - name: two servers do not add up to a fifth
    interval: 1m
    input_series:
      - {series: 'gpubus_usable_mib{instance="a"}', values: 1000x80}
      - {series: 'gpubus_usable_mib{instance="b"}', values: 1000x80}
      - {series: 'gpubus_waiting_pods{instance="a"}', values: 1x75 0x5}
      - {series: 'gpubus_waiting_pods{instance="b"}', values: 1x75 0x5}
      - {series: 'gpubus_stranded_mib{instance="a", reason="compute"}', values: 150x80}
      - {series: 'gpubus_stranded_mib{instance="b", reason="compute"}', values: 150x80}
      - {series: 'gpubus_stranded_mib{instance="a", reason="host"}', values: 0x39 100x40}
      - {series: 'gpubus_stranded_mib{instance="b", reason="host"}', values: 0x39 100x40}
    alert_rule_test:
      - {eval_time: 39m, alertname: GpubusMemoryStranded, exp_alerts: []}
      - eval_time: 72m
        alertname: GpubusMemoryStranded
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: Over a fifth of all GPU memory is stranded while pods wait.
              description: The cluster dashboard shows the causes and the cards.
      - {eval_time: 78m, alertname: GpubusMemoryStranded, exp_alerts: []}
  - name: held cards stay idle, and a gang aborts each minute
    interval: 1m
    input_series:
      - {series: 'gpubus_held_idle_gpus{instance="a"}', values: 7x130}
      - {series: 'gpubus_gang_aborts_total{instance="a"}', values: 0 1 2 2x40 3+1x40}
    alert_rule_test:
      - {eval_time: 119m, alertname: GpubusHeldCardsIdle, exp_alerts: []}
      - eval_time: 122m
        alertname: GpubusHeldCardsIdle
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: Cards have been held for a waiting job, and idle, for two hours.
              description: '`gpubus queue` shows where. A pod that never ends may be in the way.'
      - {eval_time: 30m, alertname: GpubusGangAborting, exp_alerts: []}
      - eval_time: 70m
        alertname: GpubusGangAborting
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A gang is planned again and again, and never bound.
              description: '`gpubus queue` and its GangAborted events give the cause.'
  - name: the leader cannot store the accounts
    interval: 1m
    input_series:
      - {series: 'gpubus_accounts_failing{instance="a"}', values: 0x4 1x30}
      - {series: 'gpubus_accounts_failing{instance="b"}', values: 0x35}
    alert_rule_test:
      - {eval_time: 15m, alertname: GpubusAccountsFailing, exp_alerts: []}
      - eval_time: 25m
        alertname: GpubusAccountsFailing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The accounts are not being stored.
              description: '`gpubus doctor` says why. Bookings are not affected.'
