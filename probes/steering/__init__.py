"""Interventions on the residual stream, and what they change."""
