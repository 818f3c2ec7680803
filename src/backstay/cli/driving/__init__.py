"""Building the agent that a launch describes, and driving its run or its chat."""
