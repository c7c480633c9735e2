from .checkpoint import Checkpoint as Checkpoint  # until the engine imports it from there
