description: WireGuard between sites, with the head as the hub. A cluster that needs it gets it by itself.
recipes: [tunnel]
