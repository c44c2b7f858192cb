/* Asking the user. Ctrl-C or the end of the input ends the program, with the terminal as it was. */
#pragma once

/* The index of the choice. `choices` ends with NULL. A menu on a terminal, and else numbered. */
int prompt_choose(const char *question, const char *const *choices, int preset);
/* What was typed, trimmed; "" for just Enter. Valid until the next call. */
const char *prompt_line(const char *question, const char *preset);
