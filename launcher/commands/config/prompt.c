#include "launcher/commands/config/prompt.h"

#include <ctype.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <termios.h>
#include <unistd.h>

#include "config/base/files.h"
#include "launcher/base/support.h"

enum { CONTROL_C = 3, CONTROL_D = 4, ESCAPE = 27, LONGEST_ANSWER = 4096 };

static struct termios usual;
static volatile sig_atomic_t is_raw;

static void leave_raw_mode(void) {
    if (is_raw)
        tcsetattr(STDIN_FILENO, TCSANOW, &usual);
    is_raw = false;
}

/* NOLINTBEGIN(bugprone-signal-handler, cert-sig30-c, cert-msc54-cpp): all of it is safe there */
static _Noreturn void give_up(int signal) {
    static const char words[] = "\naccel-config: stopped; nothing was written\n";
    leave_raw_mode();
    file_write_all(STDERR_FILENO, words, sizeof words - 1);
    _exit(signal ? EXIT_SIGNAL_BASE + signal : EXIT_FAILURE);
}
/* NOLINTEND(bugprone-signal-handler, cert-sig30-c, cert-msc54-cpp) */

static int next_byte(void) {
    static const int stops[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};
    static bool catching;
    for (size_t i = 0; !catching && i < COUNT_OF(stops); i++)
        sigaction(stops[i], &(struct sigaction){.sa_handler = give_up}, NULL);
    catching = true;
    unsigned char byte = 0;
    fflush(stdout);
    if (read(STDIN_FILENO, &byte, 1) != 1 || (is_raw && byte == CONTROL_D))
        give_up(0);
    if (is_raw && byte == CONTROL_C)
        give_up(SIGINT);
    return byte;
}

const char *prompt_line(const char *question, const char *preset) {
    static char line[LONGEST_ANSWER + 2];
    size_t size = 0;
    printf("%s%s%s%s%s%s ", style(STDOUT_FILENO, BOLD), question, style(STDOUT_FILENO, PLAIN),
           *preset ? " [" : "", preset, *preset ? "]" : "");
    for (int byte; (byte = next_byte()) != '\n';)
        if (size <= LONGEST_ANSWER && (size > 0 || !strchr(" \t", byte)))
            line[size++] = (char)byte;
    if (!isatty(STDIN_FILENO))
        putchar('\n');
    if (size > LONGEST_ANSWER) {
        printf("  An answer may have %d bytes.\n", LONGEST_ANSWER);
        return prompt_line(question, preset);
    }
    while (size > 0 && strchr(" \t\r", line[size - 1]))
        size--;
    line[size] = '\0';
    return line;
}

static int choose_by_number(const char *question, const char *const *choices, int count,
                            int preset) {
    puts(question);
    for (int i = 0; i < count; i++)
        printf("  %d) %s\n", i + 1, choices[i]);
    for (;;) {
        const char *answer = prompt_line("Choice", (char[]){(char)('1' + preset), 0});
        for (int i = 0; i < count; i++)
            if (!*answer ? i == preset
                         : (*answer == '1' + i && !answer[1]) ||
                               strncasecmp(answer, choices[i], strlen(answer)) == 0)
                return i;
        printf("  Type a number from 1 to %d.\n", count);
    }
}

/* Arrows come as ESC [ A or ESC O A. */
static int next_key(void) {
    int key = next_byte();
    if (key != ESCAPE || ((key = next_byte()) != '[' && key != 'O'))
        return key;
    key = next_byte();
    return key == 'A' ? 'k' : key == 'B' ? 'j' : 0;
}

int prompt_choose(const char *question, const char *const *choices, int preset) {
    int count = 0, chosen = preset;
    while (choices[count])
        count++;
    if (count == 0 || !is_smart_terminal(STDOUT_FILENO) || tcgetattr(STDIN_FILENO, &usual) < 0)
        return choose_by_number(question, choices, count, preset);
    struct termios raw = usual;
    raw.c_lflag &= ~(tcflag_t)(ICANON | ECHO | ISIG);
    raw.c_cc[VMIN] = 1;
    is_raw = true;
    tcsetattr(STDIN_FILENO, TCSANOW, &raw);
    const char *bold = style(STDOUT_FILENO, BOLD), *plain = style(STDOUT_FILENO, PLAIN);
    printf("%s%s%s (arrows, then Enter)\n", bold, question, plain);
    for (int key = 0; key != '\n' && key != '\r';) {
        chosen = key >= '1' && key < '1' + count
                     ? key - '1'
                     : (chosen + count + (key == 'j') - (key == 'k')) % count;
        for (int i = count - 1; key != 'j' && key != 'k' && i >= 0; i--)
            chosen = tolower(key) == tolower((unsigned char)*choices[i]) ? i : chosen;
        for (int i = 0; i < count; i++)
            printf("%s%s\033[K\n", i == chosen ? " > " : "   ", choices[i]);
        key = next_key();
        printf("\033[%dA", count);
    }
    printf("\033[A\033[J%s%s%s %s\n", bold, question, plain, choices[chosen]);
    leave_raw_mode();
    return chosen;
}
