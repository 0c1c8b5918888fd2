"""The code that runs beside Dynamo. It is copied alone into the engine's environment, as `trimtab_worker`."""
