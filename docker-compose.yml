# The local stack with its dashboards: `docker compose up`, then http://127.0.0.1:3000.
# docs/local-stack.md describes it. It has no authentication, so its ports are on loopback only.
# Restarting control-plane gives an empty cluster with new keys, so server and agents restart too.
name: gpubus

# All services share one network namespace, and so meet on loopback as under `gpubus up`.
x-joined: &joined
  network_mode: service:network
  init: true

x-gpubus: &gpubus
  <<: *joined
  build: {context: ., dockerfile: deploy/Dockerfile, target: local}
  environment: {GPUBUS_DIR: /stack}

x-check: &check
  interval: 10s
  timeout: 20s
  retries: 6
  start_period: 2m

services:
  # Owns the namespace, so that any other service can be restarted. It also passes the published
  # port on to loopback, since the server would take a call from Docker's bridge for a stranger's.
  network:
    image: busybox:1.37.0
    init: true
    command: [nc, -ll, -p, "8079", -e, nc, 127.0.0.1, "8080"]
    ports:
      - 127.0.0.1:3000:3000 # Grafana
      - 127.0.0.1:8080:8079 # gpubus
      - 127.0.0.1:9090:9090 # Prometheus
      - 127.0.0.1:9092:9092 # Kafka

  kafka:
    <<: *joined
    image: apache/kafka:4.4.0
    environment:
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_NODE_ID: "1"
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: PLAINTEXT://0.0.0.0:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /tmp/kafka-logs
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
    healthcheck:
      <<: *check
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, "--bootstrap-server=127.0.0.1:9092", --list]
      interval: 20s

  # etcd, kube-apiserver, the schedulers and the controllers. Each start is an empty cluster.
  control-plane:
    <<: *gpubus
    command:
      - up
      - --kafka=127.0.0.1:9092
      - --external-ports=8080,8443,8081
      - --nodes=/compose/nodes.yaml
      - --apply=/compose/workload.yaml
    volumes: [stack:/stack, cache:/cache, ./deploy/compose:/compose:ro]
    depends_on:
      kafka: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: [CMD, /stack/gpubus-run/bin/kubectl, get, --raw=/readyz]
      start_period: 30m # The first start downloads Kubernetes.

  server:
    <<: *gpubus
    command:
      - serve
      - --kubeconfig=/stack/gpubus-run/kubeconfig
      - --kafka=127.0.0.1:9092
      - --topic-prefix=gpubus
      - --host=127.0.0.1
      - --port=8080
      - --policy=priced
      - --mirror-namespace=default
      - --webhook-port=8443
      - --tls-cert-file=/stack/gpubus-run/tls.crt
      - --tls-key-file=/stack/gpubus-run/tls.key
    volumes: [stack:/stack:ro]
    depends_on:
      control-plane: {condition: service_healthy, restart: true}
    healthcheck:
      <<: *check
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen("http://127.0.0.1:8080/readyz", timeout=10)

  agents:
    <<: *gpubus
    command:
      - simulate
      - --kubeconfig=/stack/gpubus-run/kubeconfig
      - --kafka=127.0.0.1:9092
      - --topic-prefix=gpubus
      - --port=8081
      - /stack/gpubus-run/nodes.json
    volumes: [stack:/stack:ro]
    depends_on:
      control-plane: {condition: service_healthy, restart: true}
    healthcheck:
      <<: *check
      # Written once every node has reported.
      test: [CMD, test, -f, /stack/stack.json]

  prometheus:
    <<: *joined
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    volumes: [./deploy/prometheus:/etc/prometheus:ro]
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, -O-, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *joined
    image: grafana/grafana:12.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/cluster.json
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, -O-, "http://127.0.0.1:3000/api/health"]

volumes:
  stack:
  cache:
