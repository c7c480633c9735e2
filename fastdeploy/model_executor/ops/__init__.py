"""FastDeploy's import path for the ops."""
