description: The cluster's users, with one uid each and one shared /home.
recipes: [users, home]
