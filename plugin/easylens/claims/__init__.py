"""The answer check: `markup` and `parsing` turn an answer into claims, which `checking` compares with the findings."""
