"""How work runs on the machine at hand. Nothing here knows of measures or models."""
