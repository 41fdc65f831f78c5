# Needs pip install '.[mlflow]'
mlflow:
  _target_: lightning.pytorch.loggers.MLFlowLogger
  experiment_name: anchordet
  tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,"sqlite:///mlflow.db"}
