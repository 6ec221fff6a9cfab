description: Sets read-ahead, queue depth and scheduler of disks.
recipes: [io]
