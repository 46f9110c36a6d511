"""OpenTelemetry spans, made by an observer of committed events."""
