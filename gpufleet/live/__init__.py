"""Views of a running fleet, which use only its public API and telemetry."""
