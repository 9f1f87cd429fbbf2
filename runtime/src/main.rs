/// Blocks that one thread takes are mostly freed by another, which the C library does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    cdc_run::cli::main()
}
