"""How the controller reaches nodes: keys, gateways and connections."""
