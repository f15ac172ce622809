"""Scaling, tuning and calibration around a posterior, for scikit-learn and the command line."""
