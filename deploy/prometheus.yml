scrape_configs:
  - job_name: attnd
    scrape_interval: 5s
    authorization:
      credentials_file: /run/secrets/api-key
    static_configs:
      - targets: ["attnd:8000"]
