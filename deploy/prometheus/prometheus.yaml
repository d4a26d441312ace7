# Scrapes one cluster. Frontends report on streams and jobs only to a login, so create the account first:
#
#   CREATE USER prometheus IDENTIFIED BY 'a long secret';
#   GRANT SHOW_PRIV ON *.* TO prometheus;
#
# That account can list every object, but cannot read rows. Without TLS, its password crosses the
# network in the clear.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: freshet
    basic_auth:
      username: prometheus
      password_file: /etc/prometheus/freshet-password
    static_configs:
      - targets: ["fe1:8030", "fe2:8030", "fe3:8030", "be1:8040", "be2:8040", "be3:8040"]
