"""Distributed FFTs."""

from .plan import FFTPlan, plan_fft

__all__ = ["FFTPlan", "plan_fft"]
