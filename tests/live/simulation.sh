# ./run check simulation [SEEDS [FIRST_SEED]]: the fault simulation, on 100,000 seeds by default.
build release test_indexer
KVATLAS_SEEDS=${1:-100000} KVATLAS_FIRST_SEED=${2:-0} build/tests/test_indexer 'simulation:*'
