# One daemon, with Prometheus and a Grafana dashboard at http://localhost:3000. In this folder:
#
#   openssl rand -hex 32 > api-key
#   docker compose up
name: attnd

services:
  attnd:
    build: {context: .., dockerfile: deploy/Dockerfile}
    image: attnd:0.2.0
    environment:
      ATTND_DEVICE: cuda
      ATTND_API_KEY_FILE: /run/secrets/api-key
      ATTND_STATE_DIR: /var/lib/attnd
      ATTND_SPILL_DIR: /var/cache/attnd
    secrets: [api-key]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["state:/var/lib/attnd", "spill:/var/cache/attnd"]
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped
    stop_grace_period: 11m # to finish requests and save 64 GiB of caches at 125 MiB/s
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  prometheus:
    image: prom/prometheus:v3.5.0
    secrets: [api-key]
    volumes: ["./prometheus.yml:/etc/prometheus/prometheus.yml:ro"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/attnd/dashboard.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/attnd.yaml:ro
      - ./grafana/dashboard.json:/etc/attnd/dashboard.json:ro
    restart: unless-stopped

secrets:
  api-key: {file: ./api-key}

volumes:
  state: {}
  spill: {} # the disk tier
