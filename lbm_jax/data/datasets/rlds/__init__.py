"""RLDS datasets, in TFRecord or ArrayRecord shards, without TensorFlow."""
