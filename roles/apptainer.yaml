description: Lets users run containers.
recipes: [apptainer]
