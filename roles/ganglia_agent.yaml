description: Sends the node's metrics to the collector.
recipes: [ganglia.agent]
