description: Collects every agent's metrics, keeps their history and serves Ganglia's page.
roles: [ganglia_agent]
recipes: [ganglia.collector, ganglia.web]
