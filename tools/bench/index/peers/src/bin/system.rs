fn main() {
    kvatlas_peers::main();
}
