//! The options against their variables and their page of the manual.

use super::*;

#[test]
fn every_option_has_its_variable_and_is_documented() {
    let page = include_str!("../../../../docs/cli.md");
    let cli = Cli::command();
    let options = cli.get_subcommands().chain([&cli]).flat_map(clap::Command::get_arguments);
    for option in options.filter(|option| !option.is_hide_set()) {
        let Some(long) = option.get_long() else { continue };
        let variable = format!("BATON_{}", long.to_uppercase().replace('-', "_"));
        assert_eq!(option.get_env(), Some(variable.as_ref()));
        assert!(page.contains(&format!("| `--{long}")), "docs/cli.md lacks --{long}");
    }
}
