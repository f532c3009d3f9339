"""Prediction, evaluation, Grad-CAM and export of a trained model."""
