# A conf/project_defaults.yaml in the working directory replaces this file. Its values apply to every command, as in:
#   run: {resume: fork}
