"""The JSON API, a module for each subject. The pages call these functions too."""
