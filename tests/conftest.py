import os

os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true", MINIO_UPDATE="off", TF_CPP_MIN_LOG_LEVEL="2")
