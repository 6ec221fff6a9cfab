description: Offers the node's metrics to Prometheus. The head lists all such nodes.
recipes: [prometheus.exporter]
