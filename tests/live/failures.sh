# ./run check failures [SEEDS [FIRST_SEED]]: the simulation of failing workers, on 100,000 seeds by default.
build release test_router
KVATLAS_LOG=off KVATLAS_SEEDS=${1:-100000} KVATLAS_FIRST_SEED=${2:-0} build/tests/test_router 'simulation:*'
