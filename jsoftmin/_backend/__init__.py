"""All that knows XLA, a platform or a mesh of devices. No formula lives here."""
