//! Plans and figures are checked as values; whole commands run against scripted servers.

mod commands;
mod figures;
mod plans;
mod servers;

use clap::{CommandFactory, Parser};

use crate::Options;

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    options: Options,
}

fn parse(line: &str) -> Options {
    Cli::try_parse_from(["bench"].into_iter().chain(line.split(' '))).unwrap().options
}

#[test]
fn every_option_has_its_variable_and_is_documented() {
    let page = include_str!("../../../../docs/bench.md");
    for option in Cli::command().get_subcommands().flat_map(clap::Command::get_arguments) {
        let Some(long) = option.get_long() else { continue };
        let variable = format!("BATON_{}", long.to_uppercase().replace('-', "_"));
        assert_eq!(option.get_env(), Some(variable.as_ref()));
        assert!(page.contains(&format!("| `--{long} ")), "docs/bench.md lacks --{long}");
    }
}
