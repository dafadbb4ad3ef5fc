"""The state that checkpoints hold, and how a run goes on from one."""
