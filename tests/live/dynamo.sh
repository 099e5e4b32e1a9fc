# Compares predictions with the hits of Dynamo's mock workers over NATS, and replies with those of Dynamo's indexer.
# KVATLAS_DYNAMO_PYTHON may name a Python that already has Dynamo.

source tests/live/engines/setup.sh
need_engine dynamo KVATLAS_DYNAMO_PYTHON 1
run_check --isolated check_dynamo_workers.py
run_check --isolated check_dynamo_indexer.py
