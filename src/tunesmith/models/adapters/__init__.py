"""Parameter-efficient adapters, in the format of PEFT."""
