description: A Prometheus server that scrapes the cluster's exporters.
roles: [node_exporter]
recipes: [prometheus.server]
