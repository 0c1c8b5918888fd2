from hypothesis import HealthCheck, settings

# The same inputs on every run. `--hypothesis-profile=thorough` searches further, with new ones.
_ALWAYS = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("thorough", max_examples=5000, **_ALWAYS)
settings.register_profile("default", max_examples=100, derandomize=True, **_ALWAYS)
