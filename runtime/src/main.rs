fn main() {
    cdc_run::cli::main()
}
