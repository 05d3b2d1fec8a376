"""From a job and facts about its hosts to a command line. Pure, but for `detect`."""
