# Runs 10,000 fetches, each with a fault: a flipped bit, a cut, a freeze, a killed source, evictions or a reset.
build release test_blockmgr
KVATLAS_FAULTS=10000 KVATLAS_LOG=off build/tests/test_blockmgr 'peers: no fault*'
