fn main() -> std::process::ExitCode {
    cdc_run::cli::main()
}
