/* --help and --help-settings, made from the tables. */
#pragma once

void help_print(void);
/* Markdown, which is also the reference in accel.ini(5). */
void help_print_settings(void);
