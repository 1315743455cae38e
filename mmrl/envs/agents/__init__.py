"""A user's own agent as an environment: each call to its chat endpoint is an observation, and the reply a step."""
